"""What dishonest clients do: the base class, the built-in attacks with their options, and the stage that runs one."""
