"""What the plugin needs of Lightning's Trainer."""
