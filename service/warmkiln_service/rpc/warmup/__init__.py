"""Gets engines ready before requests need them: for Compile, a start, a reload or the fleet."""
