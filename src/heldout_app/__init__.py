"""What each party does, with no command line. Private: no name here is a public interface."""
