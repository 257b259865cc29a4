"""What watches the phases of a case. The phases know none of these."""
