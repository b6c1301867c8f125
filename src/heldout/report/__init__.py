"""A verdict or an audited history, as one HTML page or as a CSV of runs."""
