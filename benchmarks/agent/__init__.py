"""Training the agent, and finding out what each part of the search is worth."""
