"""Results as text, HTML, plots and data frames. Each format dispatches on the schema type."""
