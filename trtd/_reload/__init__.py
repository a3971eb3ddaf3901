"""A reload: every host reads the spec, the key and the model anew, and the head judges that."""
