"""Tables, figures and the HTML page, from saved results alone."""

RESULTS_VERSION = 1
