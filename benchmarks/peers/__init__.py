"""fedloom against pfl, Flower, BlazeFL and a hand-written loop. docs/speed.md has the method."""
