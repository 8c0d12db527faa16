"""HTTP routes. Each validates its input, calls a service and builds the response.

OpenAPI operation ids derive from the routes' names, so renaming a route breaks generated clients.
"""
