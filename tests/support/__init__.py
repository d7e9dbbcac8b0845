"""Mock servers, process runners, request builders and response parsers, shared by tests and benchmarks."""
