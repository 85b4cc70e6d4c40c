"""External methods: users' own policies and rankers, scored as the built-in ones are."""
