"""Defines each command's result, and shows it in a terminal or a report. It is internal."""
