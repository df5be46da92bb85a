"""From the images in a request to the pictures that a tower takes."""
