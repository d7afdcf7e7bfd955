"""The comparison of a sweep's runs, as tables and figures."""
