"""The simulator, the lab and the demo. Private: no name here is a public interface."""
