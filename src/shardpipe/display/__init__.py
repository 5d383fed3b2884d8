"""Values as HTML, for previews and notebooks. It knows nothing of datasets."""
