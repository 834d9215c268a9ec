"""The life of a run: its folder, its guards, and how it saves, stops and resumes."""
