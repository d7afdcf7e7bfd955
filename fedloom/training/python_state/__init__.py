"""The state that a user's code keeps in Python's own objects: finding it, seeing it change, and putting it back."""
