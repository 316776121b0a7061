"""A Page, and the HTML, Markdown or notebook's cell that it becomes."""
