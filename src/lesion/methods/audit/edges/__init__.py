"""What an audit does differently when the members are edges."""
