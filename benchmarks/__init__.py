"""Speed, as ratios to PostgreSQL's own tools in one run. See docs/performance.md."""
