//! Starts and stops real clusters for the tests.
