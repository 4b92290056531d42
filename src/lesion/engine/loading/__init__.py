"""Load a model, place its weights, and check that lesion runs it exactly."""
