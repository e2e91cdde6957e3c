"""`fused=True`: mmdet's steps edit a plan of the image, which is rendered when a step needs its pixels."""
