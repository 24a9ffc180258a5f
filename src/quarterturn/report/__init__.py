"""Tables, figures and the HTML page, from saved results alone."""
