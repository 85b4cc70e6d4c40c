"""One module for each subcommand of `hgru`, with a `main(command, arguments)`."""
