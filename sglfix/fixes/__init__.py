"""One module a fix. Each has `PATCHES`: a function for every target that the fix changes."""
