"""What all ops share: the primitive with its rules, the choice of implementation, and the sequence options."""
