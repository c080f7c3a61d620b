"""The runs that come with Glasswork, each in a folder named for its model."""
