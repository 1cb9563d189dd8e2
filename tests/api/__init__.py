"""What a user can do: public names and the command line only."""
