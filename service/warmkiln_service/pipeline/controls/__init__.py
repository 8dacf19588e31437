"""What each kind of ControlNet needs of a request and of its model, and how it is called."""
