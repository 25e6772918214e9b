"""Whether compiled results agree with eager's, and how closely."""
