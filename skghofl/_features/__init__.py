"""From images and texts to rows. Importing this package imports neither torch nor timm."""
