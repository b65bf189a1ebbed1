"""The one greedy core, which adds the best candidate again and again."""
