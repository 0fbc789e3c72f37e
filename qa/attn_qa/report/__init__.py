"""Records to text: the plan, the ownership table and the hardware page."""
