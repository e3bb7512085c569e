"""The timing harness behind `fastpath bench`, with its statistics and pages."""
