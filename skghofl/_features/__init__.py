"""From images to rows. Importing this package imports neither torch nor timm."""
