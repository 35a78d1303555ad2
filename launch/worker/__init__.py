"""The program that runs on every rank. Only this package imports torch."""
