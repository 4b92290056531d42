"""Files as records with named columns, whatever they hold."""
