"""Tables and pages as HTML and LaTeX, notebook execution, and the output directory."""
