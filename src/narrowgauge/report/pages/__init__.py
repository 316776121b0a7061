"""Defines a Page, and renders it as HTML, as Markdown or as a notebook's cell."""
