"""From downloads and files to arrays, episodes and transitions. Nothing here knows a task."""
