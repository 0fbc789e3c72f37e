"""Records to text: the plan, the ownership table, the workflow and the reports."""
