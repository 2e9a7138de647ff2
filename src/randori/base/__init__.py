"""What every other room needs: errors, types, settings and the kernel decorator."""
