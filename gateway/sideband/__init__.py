"""The sideband, through which an application's backend joins or ends a live call."""
