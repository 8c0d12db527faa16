"""Table reading, column type inference, feature encoding and data splitting."""
