"""From a captured launch to a launch plan."""
