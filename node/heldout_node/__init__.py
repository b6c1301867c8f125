"""What runs on a compute node. Private: no name here is a public interface."""
