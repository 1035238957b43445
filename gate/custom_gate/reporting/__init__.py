"""Results as a summary, JUnit XML, Markdown, STATUS.md and the dashboard."""
