"""Events, means and metric objects, and the record that they leave."""
