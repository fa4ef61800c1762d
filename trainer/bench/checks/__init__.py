"""`fitbooth check`: real runs that settle whether the plans and the fast paths hold on the card at hand."""
