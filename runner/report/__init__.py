"""Rows as people read them: on a terminal, in Markdown and on a page."""
