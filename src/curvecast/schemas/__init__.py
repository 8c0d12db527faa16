"""The request and result models that every interface shares."""
