"""What an administrator runs on a node: install, uninstall and enrol. No job runs this."""
